# A log-likelihood task for lm-eval that needs no download. Run it from the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/clients/capitals/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: answer
metric_list:
  - metric: acc
