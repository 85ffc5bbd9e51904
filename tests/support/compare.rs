//! The tolerance for floats. The browser tests compile this too.

/// The first element that differs by more than `relative` times its own size plus the typical size,
/// and then by `absolute`. NaN never passes.
pub fn mismatch(got: &[f32], want: &[f32], relative: f32, absolute: f32) -> Option<String> {
    if got.len() != want.len() {
        return Some(format!("{} elements instead of {}", got.len(), want.len()));
    }
    let finite = want.iter().filter(|x| x.is_finite()).map(|&x| f64::from(x).powi(2));
    let typical = (finite.sum::<f64>() / want.len().max(1) as f64).sqrt() as f32;
    let passes = |got: f32, want: f32| {
        got == want
            || (want.is_finite()
                && (got - want).abs() <= relative * (want.abs() + typical) + absolute)
    };
    let at = (0..got.len()).find(|&at| !passes(got[at], want[at]))?;
    Some(format!("element {at} is {} instead of {}", got[at], want[at]))
}
