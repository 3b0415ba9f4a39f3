# The default settings of a campaign. Every key is optional; docs/settings.md lists them all.

seed: 0

# Named models; the first is the default. With none, Gemini is used once GEMINI_API_KEY is set.
# llm:
#   main: {provider: gemini, model: gemini-helium}
#   local: {provider: openai, base_url: "http://localhost:11434/v1", model: NAME}
#   claude: {provider: anthropic, model: NAME}
#   agent: {provider: external}    # you answer, through `evolve ask` and `evolve tell`

# Your team's own knowledge, for every prompt.
# notes: [hopper.md]

# Exactly these mutators run, and their weights share out the attempts.
mutators:
  ideate: {weight: 1, ideas: 3, branches: 1}   # without it, ideas come from the playbook
  edit: {weight: 5}
  rewrite: {weight: 1}                         # a new design: at the start, and after a stall
  crossover: {weight: 1}
  repair: {weight: 3, tries: 2}                # takes a failure back to the model that made it
  refine: {weight: 6, turns: 3}                # takes back a promising kernel's timing
  tune: {weight: 45}                           # no LLM call: DEAP searches the kernel's knobs
  # mine: {prompt: prompts/mine.md}            # a Jinja2 file, relative to this one

# An island's tags steer its ideas. backend, llm, mutators, strategy and selection may differ by island too.
islands:
  - {name: memory, tags: [memory-access, latency-hiding, fusion], size: 16}
  - {name: compute, tags: [instructions, tensor-cores, occupancy, loops], size: 16}

migration: {every: 1, elites: 1, topology: ring}   # every: evaluations on an island

# max_slowdown: a kernel that takes over this many times the seed's time at any shape cannot win.
fitness: {precision: strict, timeout: 60, max_slowdown: 1.1}

# Judge on a Ray cluster, in place of this machine's GPUs.
# ray: {address: "10.0.0.1:6379"}

# Further kernels to compare the winner with: a file that defines ModelNew, or a function.
# baselines: {vendor: "package.module:function", ours: old_kernel.py}

# Limits count the whole campaign, earlier runs included. With none at all, it ends at 200 evaluations.
# budget: {evals: 500, minutes: 480, usd: 20}    # also tokens, replies, speedup and stall

# Shell commands for a new best kernel and for the end of a run.
# hooks: {best: ./deploy.sh, stop: ./notify.sh}
