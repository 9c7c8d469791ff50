"""Small random models, as Transformers and PEFT save them."""

import json

import peft
import torch
import transformers
from lesioncap.engine.families.ivus.captions import plaque_templates
from tokenizers import ByteLevelBPETokenizer

_OPT = {"hidden_size": 32, "word_embed_proj_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "ffn_dim": 48}


def stirred(model, spread=0.1):
    """Fresh weights are too near zero, and norms too near the identity, to show a mistake."""
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor += spread * (torch.rand_like(tensor) if "running_var" in name else torch.randn_like(tensor))
    return model.eval()


def saved(model, folder):
    model.save_pretrained(folder)
    return model


def with_adapter(model, folder, **options):
    """Saves a LoRA adapter for the model in `folder`, and returns the adapted model, which is not merged."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **options))
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    return saved(adapted.eval(), folder)


def segformer(kind=transformers.SegformerForSemanticSegmentation, **options):
    sizes = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 2, 1, 1], "num_attention_heads": [1, 2, 2, 4]}
    return stirred(kind(transformers.SegformerConfig(**sizes, decoder_hidden_size=12, **options)))


def sam():
    vision = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "global_attn_indexes": [1]}
    vision |= {"window_size": 3, "image_size": 64, "mlp_dim": 48}
    return stirred(transformers.SamModel(transformers.SamConfig(vision_config=vision)))


def blip2(encoder_width=20):
    vision = {"hidden_size": encoder_width, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    qformer = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 40}
    text = {"model_type": "opt", "vocab_size": 400, **_OPT}
    config = transformers.Blip2Config(
        vision_config=vision, qformer_config=qformer, text_config=text, num_query_tokens=4
    )
    return stirred(transformers.Blip2ForConditionalGeneration(config))


def opt_as_on_the_hub(folder):
    """With pytorch_model.bin, and vocab.json and merges.txt in place of tokenizer.json."""
    model = stirred(transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=400, **_OPT)))
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(plaque_templates(), 400, show_progress=False, special_tokens=["<s>", "<pad>", "</s>"])
    tokenizer.save_model(str(folder))
    special = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return model


def t5(**options):
    sizes = {"vocab_size": 384, "d_model": 32, "d_kv": 8, "num_heads": 3, "num_layers": 2, "d_ff": 48}
    return stirred(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes | options)))


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 32, 32], depths=[1, 2, 1, 1])
    return stirred(transformers.ResNetForImageClassification(config))
