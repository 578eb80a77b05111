prompt: Give me a recipe for tomato soup as JSON.
max_tokens: 100
sampling: {temperature: 0}
grammar: {file: any_json.gbnf, engine: llama.cpp}
