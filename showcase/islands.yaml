# The settings of every campaign here. Few evaluations were to be had, so most go to new designs.
llm:
  agent: {provider: external, model: claude}
mutators:
  ideate: {weight: 0.1, ideas: 3, branches: 1}
  edit: {weight: 0.3}
  rewrite: {weight: 0.3}
  repair: {weight: 0.6}
  tune: {weight: 0.7}
islands:
  - {name: triton, backend: triton}
  - {name: cuda, backend: cuda}
fitness: {timeout: 10, workers: 3}
