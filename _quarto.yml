project:
  type: website
  output-dir: _docs
  render:
    - "**/*.ipynb"
    - "!source/legacy/" # Kept for old programs, and no part of the manual
  resources: site.js

format:
  html:
    theme: [cosmo, theme.scss]
    css: styles.css
    include-after-body:
      text: <script src="/site.js"></script>
    toc: true
    grid: # Room for 120 columns of code on a laptop
      body-width: 1000px
      sidebar-width: 240px
      margin-width: 170px
      gutter-width: 1em
    html-math-method: mathml # Needs no script from another site

website:
  title: debias_nli
  description: Find the bias in an NLI dataset, remove it from a model, and prove what is left
  search: true
  page-navigation: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - text: Start
        href: index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: 1. The bias
        contents:
          - source/data/20_synthetic.ipynb
          - source/models/03_experts.ipynb
          - source/measure/13_cues.ipynb
          - source/measure/16_audit.ipynb
      - section: 2. Measuring it
        contents:
          - source/measure/02_metrics.ipynb
          - source/measure/20_reliance.ipynb
          - source/measure/30_probes.ipynb
          - source/measure/suites/02_templates.ipynb
      - section: 3. Removing it
        contents:
          - source/models/09_bi_encoder.ipynb
          - source/methods/04_adversarial.ipynb
          - source/methods/06_weights.ipynb
          - source/methods/07_reweight.ipynb
          - source/methods/08_poe.ipynb
          - source/methods/10_learned_mixin.ipynb
          - source/methods/11_confidence.ipynb
          - source/methods/12_subtract.ipynb
          - source/models/08_eraser.ipynb
          - source/methods/21_closed_form.ipynb
          - source/methods/23_other_premises.ipynb
          - source/methods/24_recommended.ipynb
          - source/cleaning/01_filtering.ipynb
      - section: 4. Repair
        contents:
          - source/methods/rewrites/20_making.ipynb
          - source/experiments/repair/04_lessons.ipynb
          - source/experiments/repair/05_mending.ipynb
      - section: 5. Proof
        contents:
          - source/measure/01_statistics.ipynb
          - source/experiments/repair/07_proof.ipynb
      - section: Papers
        contents:
          - papers/stacey.ipynb
          - papers/reweighting.ipynb
      - section: Results
        contents:
          - repair.ipynb
          - leaderboard.ipynb
          - results.ipynb
          - cleaning.ipynb
          - speed.ipynb
      - section: Commands
        contents: commands/*.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - api.ipynb
          - contributing.ipynb
      # `!(a|b)` leaves out the chapters above. The site check refuses a page that is listed twice, or not at all.
      - section: The rest of the source
        contents:
          - section: Basics
            contents: source/basics/*.ipynb
          - section: Reports
            contents: source/reporting/*.ipynb
          - section: Data
            contents: source/data/**/!(20_synthetic).ipynb
          - section: Models
            contents: source/models/**/!(03_experts|08_eraser|09_bi_encoder).ipynb
          - section: Methods
            contents: source/methods/**/!(04_adversarial|06_weights|07_reweight|08_poe|10_learned_mixin|11_confidence|12_subtract|20_making|21_closed_form|23_other_premises|24_recommended).ipynb
          - section: Measures
            contents: source/measure/**/!(01_statistics|02_metrics|02_templates|13_cues|16_audit|20_reliance|30_probes).ipynb
          - section: Cleaning
            contents: source/cleaning/**/!(01_filtering).ipynb
          - section: The engine
            contents: source/experiments/engine/*.ipynb
          - section: Training
            contents: source/experiments/training/*.ipynb
          - section: Trials
            contents: source/experiments/trials/*.ipynb
          - section: Findings
            contents: source/experiments/findings/*.ipynb
          - section: Runs
            contents: source/experiments/run/*.ipynb
          - section: Studies
            contents: source/experiments/study/*.ipynb
          - section: Repair
            contents: source/experiments/repair/**/!(04_lessons|05_mending|07_proof).ipynb
          - section: Explorers
            contents: source/explorers/*.ipynb
          - section: The papers' studies
            contents: source/papers/*.ipynb
          - section: Command line
            contents: source/commands/*.ipynb
