//! The identities of a log's lines, with repeats, at nine bytes a line.

use crate::files::Digest;

#[derive(Clone, Debug, Default)]
pub struct Bag {
    sorted: Vec<Digest>,
    taken: Vec<bool>,
}

impl From<Vec<Digest>> for Bag {
    fn from(mut sorted: Vec<Digest>) -> Self {
        sorted.sort_unstable();
        Self { taken: vec![false; sorted.len()], sorted }
    }
}

impl Bag {
    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    pub fn as_slice(&self) -> &[Digest] {
        &self.sorted
    }

    pub fn contains(&self, id: Digest) -> bool {
        self.sorted.binary_search(&id).is_ok()
    }

    /// Uses up one occurrence, if any is left.
    pub fn take(&mut self, id: Digest) -> bool {
        let start = self.sorted.partition_point(|other| *other < id);
        let end = self.sorted.partition_point(|other| *other <= id);
        let free = start + self.taken[start..end].partition_point(|taken| *taken);
        (free < end).then(|| self.taken[free] = true).is_some()
    }

    /// What this has more often than `other`.
    pub fn minus(&self, other: &Self) -> Self {
        let mut others = other.sorted.iter().peekable();
        let is_surplus = |id: &&Digest| {
            while others.next_if(|other| other < id).is_some() {}
            others.next_if_eq(id).is_none()
        };
        self.sorted.iter().filter(is_surplus).copied().collect::<Vec<_>>().into()
    }
}
