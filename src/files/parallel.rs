//! Spreads work that is mostly system calls over the machine's cores.

const MAX_THREADS: usize = 8;

/// Gives each thread a share of at least `least` items, and joins the results in order.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    least: usize,
    work: impl Fn(&[T]) -> Vec<R> + Sync,
) -> Vec<R> {
    if items.len() < 2 * least {
        return work(items);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let (first, others) = items.split_at(items.len().div_ceil(threads).max(least));
    std::thread::scope(|scope| {
        let others: Vec<_> =
            others.chunks(first.len()).map(|share| scope.spawn(|| work(share))).collect();
        let mut results = work(first);
        for other in others {
            results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    })
}
