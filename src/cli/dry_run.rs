//! What a dry run reports.

use serde_json::json;
use tightrope::{Plan, Result};

use crate::output::Output;
use crate::recording::TraceOptions;

/// The plans of one step, each with how often it runs.
pub struct StepPlan(pub Vec<(Plan, u64)>);

impl StepPlan {
    pub fn largest(&self) -> &Plan {
        let plans = self.0.iter().map(|(plan, _)| plan);
        plans.max_by_key(|plan| plan.peak_bytes()).expect("a step has a plan")
    }

    pub fn report(&self, plan_seconds: f64, traces: &TraceOptions, output: Output) -> Result<()> {
        traces.save(self.largest().trace())?;
        output.record(json!({
            "planned_bytes": self.largest().peak_bytes(),
            "flops": self.total(Plan::flops),
            "recomputed_flops": self.total(Plan::recomputed_flops),
            "uploaded_bytes": self.total(Plan::uploaded_bytes),
            "plan_seconds": plan_seconds,
        }))
    }

    fn total(&self, figure: fn(&Plan) -> u64) -> u64 {
        let figures = self.0.iter().map(|(plan, runs)| figure(plan).saturating_mul(*runs));
        figures.fold(0, u64::saturating_add)
    }
}
