prompt: Write a shopping list for pancakes, with amounts.
sampling: {temperature: 0.7, top_p: 0.9}
grammar: {file: shopping_list.gbnf}
