site_name: cleanrl-continuous
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [assets/extra.css]
hooks: [scripts/docs_hooks.py]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
nav:
  - Overview: index.md
  - Guides: [own-env.md, suites.md, fast.md, tuning.md, sweeps.md, from-cleanrl.md]
  - Algorithms: [ddpg.md, td3.md, td7.md, sac.md, her.md, ppo.md, d4pg.md, playground.md]
  - Every script: [envs.md, bounds.md, normalization.md, replay.md, running.md, gpu.md]
  - Reference: [commands.md, format.md, speed.md, results.md, editing.md]
