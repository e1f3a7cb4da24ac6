"""The AWS Lambda host: event adapters, metrics and cold start optimization."""
