"""Speed targets, each a ratio taken in one run. `make benchmark` prints the table."""

PARTS = (
    "overhead window clock speed growth masks optimiser sampler sampler_chain llama_cpp "
    "workload speculation comparisons server proxy inside_vllm load best_configuration "
    "commands reach startup preloading kills"
)
