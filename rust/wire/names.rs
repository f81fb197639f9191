// SPDX-License-Identifier: GPL-2.0

//! Enumerations whose variants have names that operators see.

/// Declares a field-less enumeration with `ALL`, its variants in order, and `name()`.
#[macro_export]
macro_rules! named_enum {
    ($(#[$meta:meta])* $visibility:vis enum $type:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $visibility enum $type {
            $($(#[$variant_meta])* $variant,)*
        }

        impl $type {
            /// Every variant, each at the index that it casts to.
            $visibility const ALL: &'static [Self] = &[$(Self::$variant,)*];

            /// The name in counters and logs.
            $visibility const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}
