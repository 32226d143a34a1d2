"""The LLMCompiler strategy: a streaming planner, the plan language, and the joiner."""
