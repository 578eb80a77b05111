"""GPUs that are simulated on the CPU, so that their code is tested on every commit."""
