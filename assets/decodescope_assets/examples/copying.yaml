prompt: |
  Repeat this code exactly, changing only the name `total` to `result`:

  def mean_of_positive(values):
      total = 0
      count = 0
      for value in values:
          if value > 0:
              total = total + value
              count = count + 1
      if count == 0:
          raise ValueError("there are no positive values in this list")
      return total / count
max_tokens: 80
sampling: {temperature: 0}
speculation: {draft: ngram, max_draft_len: 8}
