project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap

website:
  title: debias_nli
  description: Find the bias in an NLI dataset, remove it from a model, and prove what is left
  search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - text: Start
        href: index.ipynb
      - results.ipynb
      - speed.ipynb
      - section: Basics
        contents: source/basics/*
      - section: Data
        contents: source/data/*
      - section: Models
        contents: source/models/*
      - section: Methods
        contents: source/methods/*
      - section: Measures
        contents: source/measure/*
      - section: Behavioural suites
        contents: source/suites/*
      - section: Runs and explorers
        contents: source/study/*
      - section: Studies
        contents: source/studies/*
      - section: Commands
        contents: source/commands/*
