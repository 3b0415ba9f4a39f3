# The settings from the 27th kernel on. Before that there were only the first two islands, which are the default.
llm:
  agent: {provider: external, model: claude}
islands:
  - {name: memory, tags: [memory-access, latency-hiding, fusion]}
  - {name: compute, tags: [instructions, tensor-cores, occupancy, loops]}
  - {name: algorithm, tags: [algorithm, split-k, persistent]}
fitness: {timeout: 10}
