prompt: On what date did people first land on the Moon? Answer as YYYY-MM-DD.
sampling: {temperature: 0}
grammar: {file: date.regex}
