//! Makes the main thread and its helpers really run side by side. Only Linux lets a program choose.
//!
//! A scheduler that packs light work onto few processors, as some do in a virtual machine, lets one
//! job wait behind the other for milliseconds while a processor is idle.

/// Some of the processors that agbox may use. A thread or process starts with its parent's share.
#[derive(Clone, Copy, PartialEq)]
pub enum Share {
    All,
    /// The one that the main thread was on when a share was first adopted.
    Main,
    /// All the others. With one processor there are none, which the kernel refuses.
    Helpers,
}

#[cfg(not(target_os = "linux"))]
impl Share {
    pub fn adopt(self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::sync::LazyLock;

    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    use super::Share;

    /// `None` on a machine with more processors than a set can hold.
    static FOUND: LazyLock<Option<(CpuSet, usize)>> =
        LazyLock::new(|| Some((sched_getaffinity(None).ok()?, sched_getcpu())));

    impl Share {
        /// Confines this thread to it. Later calls make only a system call, so may follow a fork.
        pub fn adopt(self) -> std::io::Result<()> {
            let Some((all, main)) = *FOUND else { return Ok(()) };
            Ok(sched_setaffinity(None, &self.of(all, main))?)
        }

        fn of(self, all: CpuSet, main: usize) -> CpuSet {
            let mut share = if self == Self::Main { CpuSet::new() } else { all };
            match self {
                Self::All => {}
                Self::Main => share.set(main),
                Self::Helpers => share.unset(main),
            }
            share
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
        fn only_what_is_allowed_is_shared_out() {
            let all = set_of(&[2, 5, 70]);
            let shares = [Share::All, Share::Main, Share::Helpers].map(|share| share.of(all, 5));
            assert_eq!(shares, [all, set_of(&[5]), set_of(&[2, 70])]);
        }

        #[test]
        fn a_thread_gets_its_processors_back() {
            let own = || sched_getaffinity(None).unwrap();
            let before = own();
            assert_eq!(crate::files::apart_from_helpers(own).count(), 1);
            assert_eq!(own(), before);
        }
    }
}
