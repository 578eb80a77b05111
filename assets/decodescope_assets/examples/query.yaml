prompt: >-
  The table orders has the columns id, customer, total and year. Write SQL that lists the customer
  and total of orders with a total over 100, largest first.
sampling: {temperature: 0}
grammar: {file: query.lark}
