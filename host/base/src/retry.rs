//! Pauses between attempts.

use std::time::Duration;

/// Returns `pause`, less up to a quarter of it. Those who failed together then do not all come back together.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(1.0 - fastrand::f64() / 4.0)
}
