// SPDX-License-Identifier: GPL-2.0

//! Enumerations whose values have names that operators see.

/// A type whose few values are numbered from 0, and named.
pub trait Named: Copy {
    /// How many values it has.
    const COUNT: usize;
    /// This value's number.
    fn index(self) -> usize;
    /// The value with that number.
    fn at(index: usize) -> Option<Self>;
    /// The name of the value with that number.
    fn name_at(index: usize) -> Option<&'static str>;
}

/// Declares a field-less enumeration that is [`Named`], with `ALL`, its variants in order, and
/// `name()`.
#[macro_export]
macro_rules! named_enum {
    ($(#[$meta:meta])* $visibility:vis enum $type:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $visibility enum $type {
            $($(#[$variant_meta])* #[doc = concat!("\n\nNamed `", $name, "`.")] $variant,)*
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

        impl $crate::names::Named for $type {
            const COUNT: usize = Self::ALL.len();

            #[inline]
            fn index(self) -> usize {
                self as usize
            }

            fn at(index: usize) -> Option<Self> {
                Self::ALL.get(index).copied()
            }

            fn name_at(index: usize) -> Option<&'static str> {
                Self::at(index).map(Self::name)
            }
        }
    };
}

/// Declares a [`Named`] enumeration that holds a value of either of two
/// [`named_enum`](crate::named_enum)s, and converts from both.
#[macro_export]
macro_rules! named_either {
    ($(#[$meta:meta])* $visibility:vis enum $type:ident {
        $left:ident($left_type:ty),
        $right:ident($right_type:ty),
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $visibility enum $type {
            $left($left_type),
            $right($right_type),
        }

        impl $type {
            /// The name in counters and logs.
            $visibility const fn name(self) -> &'static str {
                match self {
                    Self::$left(value) => value.name(),
                    Self::$right(value) => value.name(),
                }
            }
        }

        impl $crate::names::Named for $type {
            const COUNT: usize = <$left_type>::ALL.len() + <$right_type>::ALL.len();

            fn index(self) -> usize {
                match self {
                    Self::$left(value) => value as usize,
                    Self::$right(value) => <$left_type>::ALL.len() + value as usize,
                }
            }

            fn at(index: usize) -> Option<Self> {
                match index.checked_sub(<$left_type>::ALL.len()) {
                    None => <$left_type>::ALL.get(index).copied().map(Self::$left),
                    Some(index) => <$right_type>::ALL.get(index).copied().map(Self::$right),
                }
            }

            fn name_at(index: usize) -> Option<&'static str> {
                Self::at(index).map(Self::name)
            }
        }

        impl From<$left_type> for $type {
            fn from(value: $left_type) -> Self {
                Self::$left(value)
            }
        }

        impl From<$right_type> for $type {
            fn from(value: $right_type) -> Self {
                Self::$right(value)
            }
        }
    };
}

#[cfg(test)]
mod tests {
    //! The numbering that the counters rely on.

    use super::Named;

    crate::named_enum! {
        enum Fault {
            Short = "short",
            Long = "long",
        }
    }

    crate::named_enum! {
        enum Refusal {
            Busy = "busy",
        }
    }

    crate::named_either! {
        enum Either {
            Fault(Fault),
            Refusal(Refusal),
        }
    }

    #[test]
    fn each_value_of_either_enumeration_has_a_number_of_its_own() {
        let faults = Fault::ALL.iter().map(|&it| (it.into(), it.name()));
        let refusals = Refusal::ALL.iter().map(|&it| (it.into(), it.name()));
        let all: Vec<(Either, &str)> = faults.chain(refusals).collect();
        assert_eq!(all.len(), Either::COUNT);
        for (index, (value, name)) in all.into_iter().enumerate() {
            assert_eq!(value.index(), index);
            assert_eq!(Either::at(index), Some(value));
            assert_eq!(Either::name_at(index), Some(name));
        }
        assert_eq!(Either::at(Either::COUNT), None);
    }
}
