//! The results, as a Markdown table.

use std::time::Duration;

pub struct Row {
    what: String,
    figure: Figure,
    /// The most that the figure may be.
    goal: f64,
}

enum Figure {
    Ratio { agbox: Duration, baseline: Duration, baseline_is: String },
    Megabytes(f64),
}

impl Row {
    pub fn ratio(
        what: &str,
        [agbox, baseline]: [Duration; 2],
        baseline_is: &str,
        goal: f64,
    ) -> Self {
        let figure = Figure::Ratio { agbox, baseline, baseline_is: baseline_is.to_owned() };
        Self { what: what.to_owned(), figure, goal }
    }

    pub fn memory(what: &str, bytes: u64, goal_megabytes: f64) -> Self {
        let figure = Figure::Megabytes(bytes as f64 / 1e6);
        Self { what: what.to_owned(), figure, goal: goal_megabytes }
    }

    fn value(&self) -> f64 {
        match self.figure {
            Figure::Ratio { agbox, baseline, .. } => agbox.div_duration_f64(baseline),
            Figure::Megabytes(megabytes) => megabytes,
        }
    }

    pub fn is_met(&self) -> bool {
        self.value() <= self.goal
    }

    pub fn print(&self) {
        let (what, value, goal) = (&self.what, self.value(), self.goal);
        let cells = match &self.figure {
            Figure::Ratio { agbox, baseline, baseline_is } => {
                let (agbox, baseline) = (time(*agbox), time(*baseline));
                format!("{agbox} | {baseline}, {baseline_is} | {}x | {goal}x", rounded(value))
            }
            Figure::Megabytes(_) => format!("{} MB | | | {goal} MB", rounded(value)),
        };
        println!("| {what} | {cells} | {} |", if self.is_met() { "yes" } else { "**no**" });
    }
}

pub fn print_head() {
    println!("| What | agbox | Baseline | Ratio | Goal | Met |\n|---|--:|---|--:|--:|---|");
}

fn time(duration: Duration) -> String {
    match duration.as_secs_f64() {
        seconds @ 1.0.. => format!("{} s", rounded(seconds)),
        seconds @ 0.001.. => format!("{} ms", rounded(seconds * 1e3)),
        seconds => format!("{} µs", rounded(seconds * 1e6)),
    }
}

/// To three digits, and no more than three decimals.
fn rounded(number: f64) -> String {
    let decimals = [1.0, 10.0, 100.0].into_iter().filter(|step| number < *step).count();
    format!("{number:.decimals$}")
}
