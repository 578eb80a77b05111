"""What another set-up did to the answers, as part of an experiment."""
