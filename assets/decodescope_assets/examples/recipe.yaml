prompt: Give me a recipe for tomato soup as JSON.
sampling: {temperature: 0.7, top_k: 50, top_p: 0.9}
grammar: {file: recipe.json}
