// Files from a drop or a chooser to this server, and its answer line by line. A file is { name, blob }.
class Refusal extends Error {}
class TokenRefusal extends Refusal {}

const megabytes = (bytes) => `${count(Math.ceil(bytes / 1e6))} MB`;
const chosenFiles = (input) => [...input.files].map((blob) => ({ name: blob.webkitRelativePath || blob.name, blob }));

async function filesUnder(entry) {
  if (entry.isFile) return [{ name: entry.fullPath.slice(1), blob: await new Promise((...ends) => entry.file(...ends)) }];
  const reader = entry.createReader(), found = [];
  for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
    for (const child of batch) found.push(...await filesUnder(child));
  }
  return found;
}

async function droppedFiles({ items }) {
  const pending = [...items].filter((item) => item.kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry(), blob = item.getAsFile();
    return entry?.isDirectory ? filesUnder(entry) : [{ name: blob.name, blob }];
  });
  return (await Promise.all(pending)).flat();
}

/** What to call some files: their folder, or the first of them. */
function nameOf(files) {
  const tops = [...new Set(files.map(({ name }) => name.split("/")[0]))];
  return tops[0] + (tops.length > 1 ? ` and ${count(tops.length - 1)} more` : "");
}

/** A server may hang up on a large upload that it refuses, and its reason is then lost. So these are checked first. */
async function checkBeforeSending(files, headers, signal) {
  const { maxBytes, maxFiles } = $("page").dataset, bytes = files.reduce((sum, { blob }) => sum + blob.size, 0);
  if (bytes > maxBytes) throw new Refusal(`${nameOf(files)} is ${megabytes(bytes)}, and this server takes up to ${megabytes(maxBytes)} at once.`);
  if (files.length > maxFiles) throw new Refusal(`${nameOf(files)} has ${count(files.length)} files, and this server takes up to ${count(+maxFiles)} at once.`);
  if ((await fetch("v2", { headers, signal })).status === 401) throw new TokenRefusal(tokenProblem($("token").value));
}

/** Yields each line of the server's answer. `options` are `every`, and any of `scale`, `mask` and `findings`. */
async function* captionFiles(files, { every, scale, mask, findings }, signal) {
  const headers = authorization($("token").value), body = new FormData(), query = new URLSearchParams({ stream: true, every });
  await checkBeforeSending(files, headers, signal);
  for (const { name, blob } of files) body.append("file", blob, name);
  if (mask) body.append("mask", mask);
  if (findings) body.append("findings", findings);
  if (scale) query.set("mm_per_pixel", scale);
  const response = await fetch(`v1/report?${query}`, { method: "POST", body, headers, signal });
  if (!response.ok) throw new Refusal((await response.json()).error);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let parts = [], chunk; !(chunk = await reader.read()).done;) {
    const [first, ...others] = chunk.value.split("\n");
    parts.push(first);
    for (const next of others) {
      const line = JSON.parse(parts.join(""));
      if (line.error) throw new Refusal(line.error);
      yield line;
      parts = [next];
    }
  }
}
