//! Which of MLX's wheels suits a version of macOS.

/// The least version that each wheel's library loads on, newest first. The wheel for 26 alone has
/// the M5's matrix kernels. It is tagged 26.0, so pip by itself would take it too early.
const WHEELS: [[u32; 2]; 3] = [[26, 2], [15, 0], [14, 0]];

/// The major version in the tag of the newest wheel that loads on `version`, such as `15.6.1`.
pub fn wheel_for(version: &str) -> Option<u32> {
    let mut parts = version.trim().split('.').map(str::parse);
    let version = [parts.next()?.ok()?, parts.next().unwrap_or(Ok(0)).ok()?];
    WHEELS.into_iter().find(|&least| least <= version).map(|[major, _]| major)
}

#[test]
fn each_version_gets_the_newest_wheel_that_loads_on_it() {
    for (versions, wheel) in [
        (["14", "14.0", "14.7.10\n"], Some(14)),
        (["15.0", "26.0.1", "26.1"], Some(15)),
        (["26.2", "26.10", "27"], Some(26)),
        (["13.7", "", "15.x"], None),
    ] {
        assert_eq!(versions.map(wheel_for), [wheel; 3], "{versions:?}");
    }
}
