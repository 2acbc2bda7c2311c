use super::*;

#[test]
fn a_pax_record_states_its_own_length() {
    for size in 0..1100 {
        let record = pax_record(b"k", &vec![b'\n'; size]);
        let stated = record.split(|&byte| byte == b' ').next().unwrap();
        assert_eq!(stated, record.len().to_string().as_bytes());
    }
}

#[test]
fn times_before_1970_count_their_fraction_backwards() {
    assert_eq!(pax_time(123, 5), "123.000000005");
    assert_eq!(pax_time(-1, 750_000_000), "-0.250000000");
    assert_eq!(pax_time(-2, 0), "-2.000000000");
}
