"""What is known of particular kernel libraries. It adds to a finding, and never decides one."""

ADVICE = {
    "flydsl": (
        "Build the kernel once with `flyc.compile`, outside the compiled code, and call its result from the op. "
        "That result takes positional arguments only, the stream included, and writes into its outputs."
    ),
    "ninetoothed": (
        "A kernel that `ninetoothed.make` built beforehand is an ordinary Triton launch, "
        "which torch captures on a GPU with no custom op."
    ),
    "numba": "Convert with `.numpy()` inside the op too, so that only tensors cross its boundary.",
    "cupy": "Inside the op, launch on torch's current stream, through `cupy.cuda.ExternalStream`.",
}
