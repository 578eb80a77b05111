"""The back end that records inside vLLM. The plug-in itself is in `worker/vllm_plugin/`."""
