"""The mutators that prompt an LLM, and the code that reads its replies."""
