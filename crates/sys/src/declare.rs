//! Macros that declare C items and, in tests, list what the real headers must agree with.

/// Declares `repr(C)` structs and unions, and their layouts as the module's `LAYOUTS`.
///
/// `struct name in parent.field` names the type of a field whose type C leaves unnamed.
macro_rules! c_types {
    ($(
        $(#[$meta:meta])*
        pub $kind:ident $name:ident $(in $parent:ident $(. $path:ident)+)? {
            $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)+
        }
    )+) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $($(#[$field_meta])* pub $field: $type,)+
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: C types hold only integers, raw pointers and optional functions,
                    // for all of which zero is a valid value.
                    unsafe { std::mem::zeroed() }
                }
            }
        )+

        #[cfg(test)]
        pub(super) const LAYOUTS: &[$crate::header_check::Layout] = &[$(
            $crate::header_check::Layout {
                c_type: c_types!(@spelling $kind $name $($parent $($path)+)?),
                size: size_of::<$name>(),
                align: align_of::<$name>(),
                fields: &[$($crate::header_check::Field {
                    name: stringify!($field),
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                }),+],
            }
        ),+];
    };
    (@spelling $kind:ident $name:ident) => {
        concat!(stringify!($kind), " ", stringify!($name))
    };
    (@spelling $kind:ident $name:ident $parent:ident $($path:ident)+) => {
        concat!("__typeof__((*(struct ", stringify!($parent), " *)0)", $(".", stringify!($path),)+ ")")
    };
}

/// Declares groups of integer constants, and their values as the module's `CONSTANTS`.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)+)+];
    };
}
