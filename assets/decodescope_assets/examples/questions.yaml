prompts: questions.csv
concurrency: 4
max_tokens: 64
sampling: {temperature: 0}
limits: llama2-70b
