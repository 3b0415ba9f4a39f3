# The settings of the campaigns on the CPU.
llm:
  agent: {provider: external, model: claude}
notes: [portable.md]
