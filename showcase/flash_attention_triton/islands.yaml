# Two Triton islands that trade their elites.
llm:
  agent: {provider: external, model: claude}
mutators:
  ideate: {weight: 0.1, ideas: 3, branches: 1}
  edit: {weight: 0.6}
  crossover: {weight: 0.15}
  repair: {weight: 0.6}
  tune: {weight: 2.5}
islands:
  - {name: memory, backend: triton, tags: [memory-access, latency-hiding]}
  - {name: compute, backend: triton, tags: [tensor-cores, instructions, loops]}
migration: {every: 8, elites: 1, topology: ring}
fitness: {timeout: 10, workers: 6}
