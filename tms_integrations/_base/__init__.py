"""Small helpers that know nothing of GPUs: units, arguments, logging, call sites and set-up rules."""
