"""Which fast paths a training run gets."""

from steadygpt.device import Device, keep_freed_memory
from steadygpt.fast import attention, loss, trials
from steadygpt.fast.compiling import compile_model
from steadygpt.fast.lean_layers import use_lean_layers
from steadygpt.fast.recomputing import checkpoint_activations
from steadygpt.protocol import Model


def speed_up(
    model: Model, device: Device, *, compiled: bool, recomputed: bool, pretrained: bool, block_size: int = 0
) -> None:
    """`compiled` and `recomputed` have keys of their own. plain_path switches off the rest.
    `block_size` is the rows' length, which may be less than the model's context."""
    block_size = block_size or model.config.block_size
    fast = not model.config.plain_path
    chunks = fast and loss.chunks_apply(model, device)  # checked before anything is wrapped, so it compiles nothing
    kernels = trials.candidates(device, block_size, training=True)
    if fast:
        # Flash attention would ignore a window, which shows only in a row that is longer.
        length = block_size if attention.FLASH in kernels else 16
        trials.use_kernels(model, kernels, trials.lazy_trial(model, 1, length, device, training=True), device)
    if fast and device.device == "cpu":
        keep_freed_memory()
    if fast and device.device == "cpu" and not compiled:
        use_lean_layers(model)
    if pretrained and device.dtype != "float32":
        loss.centre_head(model)
    if compiled:
        compile_model(model, device.where)
    if chunks:
        loss.in_chunks(model, loss.chunk_tokens(device.where))
    if recomputed:
        checkpoint_activations(model)
