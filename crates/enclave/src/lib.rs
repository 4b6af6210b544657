//! SGX.
