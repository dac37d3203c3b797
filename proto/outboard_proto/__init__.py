"""What clients and servers must agree on: messages, dtypes, shapes, errors and addresses."""
