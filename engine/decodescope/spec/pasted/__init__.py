"""Settings as they are passed around: a llama.cpp command, a Modelfile or a request."""
