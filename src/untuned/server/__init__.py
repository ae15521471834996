"""An OpenAI-compatible API, and a page that shows why each answer came out as it did."""
