project:
  output-dir: _docs

website:
  title: "debias-nli"
  site-url: "/"
  description: "Find the bias in an NLI dataset, remove it from a model, and prove what is left"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
