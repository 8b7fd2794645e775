//! The C structs and entry points of libibverbs and librdmacm.
