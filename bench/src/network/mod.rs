use crate::Group;

pub const GROUPS: &[Group] = &[];
pub const LONG: &[Group] = &[];
