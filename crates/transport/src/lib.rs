//! PSNs, acknowledgements, RNR and retries, over any link.

#![forbid(unsafe_code)]
