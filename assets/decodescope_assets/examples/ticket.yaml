prompt: >-
  Write a bug ticket as JSON. The export button crashes the app whenever the report has no rows.
  It was reported by support@example.com.
sampling: {temperature: 0.7, top_k: 50, top_p: 0.9}
grammar: {file: ticket.json}
