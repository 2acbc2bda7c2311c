use super::*;

#[tokio::test(start_paused = true)]
async fn background_fetches_keep_to_the_rate() {
    let (traffic, start) = (Traffic::new(1000), Instant::now());
    for _ in 0..11 {
        traffic.background(500).await;
    }
    assert_eq!(start.elapsed(), Duration::from_secs(5));
}

#[tokio::test(start_paused = true)]
async fn background_fetches_wait_for_a_run_of_faults() {
    let (traffic, start) = (Traffic::new(u64::MAX), Instant::now());
    let (fetch, gap) = (Duration::from_secs(1), CALM / 2);
    let faults = async {
        for _ in 0..2 {
            let urgent = traffic.urgent();
            tokio::time::sleep(fetch).await;
            drop(urgent);
            tokio::time::sleep(gap).await;
        }
    };
    let background = async {
        traffic.background(1).await;
        start.elapsed()
    };
    let ((), waited) = tokio::join!(biased; faults, background);
    assert_eq!(waited, fetch + gap + fetch + CALM);
}
