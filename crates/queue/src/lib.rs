//! What verbs mean: QP states, work queues, CQs, keys, errors and flushing.

#![forbid(unsafe_code)]
