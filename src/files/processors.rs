//! Makes two short jobs really run side by side.
//!
//! A scheduler that packs light work onto few processors, as some do in a virtual machine, lets one
//! job wait behind the other for milliseconds while a processor is idle.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub enum Half {
    Lower,
    Upper,
}

/// The processors that a thread may use.
#[derive(Clone, Copy)]
pub struct Processors(Option<CpuSet>);

impl Processors {
    pub fn of_this_thread() -> Self {
        Self(sched_getaffinity(None).ok())
    }

    /// Runs `job` on one half of them. A thread or process that it starts inherits that half.
    pub fn on_half<T>(self, half: Half, job: impl FnOnce() -> T) -> T {
        // Only speed depends on it. With one processor, the kernel refuses the empty half.
        let _ = Self(self.0.map(|all| half.of(all))).adopt();
        let result = job();
        let _ = self.adopt();
        result
    }

    /// Gives them to this thread. It makes only a system call, so it may follow a fork.
    pub fn adopt(self) -> rustix::io::Result<()> {
        self.0.map_or(Ok(()), |set| sched_setaffinity(None, &set))
    }
}

impl Half {
    fn of(self, all: CpuSet) -> CpuSet {
        let (members, middle) =
            ((0..CpuSet::MAX_CPU).filter(|&one| all.is_set(one)), all.count() / 2);
        let mut half = CpuSet::new();
        match self {
            Self::Lower => members.take(middle as usize).for_each(|one| half.set(one)),
            Self::Upper => members.skip(middle as usize).for_each(|one| half.set(one)),
        }
        half
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set_of(members: &[usize]) -> CpuSet {
        let mut set = CpuSet::new();
        members.iter().for_each(|&one| set.set(one));
        set
    }

    #[test]
    fn the_halves_share_out_only_what_is_allowed() {
        let all = set_of(&[2, 5, 70]);
        assert_eq!([Half::Lower.of(all), Half::Upper.of(all)], [set_of(&[2]), set_of(&[5, 70])]);
    }

    #[test]
    fn a_thread_gets_its_processors_back() {
        let before = Processors::of_this_thread();
        let during = before.on_half(Half::Upper, Processors::of_this_thread);
        assert_eq!(during.0, Some(Half::Upper.of(before.0.unwrap())));
        assert_eq!(Processors::of_this_thread().0, before.0);
    }
}
