use super::number;

#[test]
fn signals_are_read_as_docker_reads_them() {
    let names = [
        "SIGQUIT",
        "term",
        "9",
        "SIGWINCH",
        "SIGSYS",
        "SIGRTMIN+3",
        "RTMAX-1",
        "0",
        "65",
        "SIGNOPE",
    ];
    let numbers =
        [Some(3), Some(15), Some(9), Some(28), Some(31), Some(37), Some(63), None, None, None];
    assert_eq!(names.map(number), numbers);
}
