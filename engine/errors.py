"""The exception family. Each message is one sentence that a user can act on."""


class LesioncapError(Exception):
    """Anything that lesioncap refuses or cannot do."""


class InputError(LesioncapError, ValueError):
    """A frame, data folder, recipe or option that cannot be used."""


class ModelError(LesioncapError):
    """A bundle or checkpoint that is missing, damaged, too new or giving wrong answers."""


class Cancelled(LesioncapError):
    """A call that was given up: by its `cancel` event, or because its `Captioner` was closed."""


class TimedOut(Cancelled, TimeoutError):
    """A call that outlasted its `timeout`."""


class DeviceError(LesioncapError):
    """A device that was asked for and cannot be used."""
