//! Any chain of views equals a naive implementation.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_store::{DType, ErrorKind, Layout, MemorySource, Tensor};

use crate::counting_in_file;

/// An array that computes every view element by element.
#[derive(Clone, Debug)]
struct Naive {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Naive {
    fn build(shape: Vec<usize>, value: impl Fn(Vec<usize>) -> f32) -> Self {
        let index = |flat: usize| {
            (0..shape.len())
                .map(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis])
                .collect()
        };
        Self { values: (0..shape.iter().product()).map(|flat| value(index(flat))).collect(), shape }
    }

    fn at(&self, index: &[usize]) -> f32 {
        self.values
            [index.iter().zip(&self.shape).fold(0, |flat, (index, extent)| flat * extent + index)]
    }
}

fn with(items: &[usize], axis: usize, item: usize) -> Vec<usize> {
    let mut items = items.to_vec();
    items[axis] = item;
    items
}

/// Applies the operation that the numbers choose to both.
fn step((tensor, naive): (Tensor, Naive), [kind, x, y, z]: [usize; 4]) -> (Tensor, Naive) {
    let (shape, axis) = (naive.shape.clone(), x % naive.shape.len());
    match kind % 6 {
        0 => {
            let start = y % shape[axis];
            let len = 1 + z % (shape[axis] - start);
            let sliced = Naive::build(with(&shape, axis, len), |index| {
                naive.at(&with(&index, axis, index[axis] + start))
            });
            (tensor.slice(axis, start..start + len).unwrap(), sliced)
        }
        1 => {
            let mut axes: Vec<usize> = (0..shape.len()).collect();
            axes.swap(axis, y % shape.len());
            axes.rotate_left(z % shape.len());
            let original = |index: Vec<usize>| {
                (0..axes.len())
                    .map(|old| index[axes.iter().position(|&a| a == old).unwrap()])
                    .collect::<Vec<_>>()
            };
            let permuted = Naive::build(axes.iter().map(|&axis| shape[axis]).collect(), |index| {
                naive.at(&original(index))
            });
            (tensor.permute(&axes).unwrap(), permuted)
        }
        2 => {
            let (mut new, mut left) = (Vec::new(), naive.values.len());
            for choice in [y, z, y / 7].into_iter().take(x % 4) {
                let divisors: Vec<usize> =
                    (1..=left).filter(|divisor| left % divisor == 0).collect();
                new.push(divisors[choice % divisors.len()]);
                left /= divisors[choice % divisors.len()];
            }
            new.push(left);
            (tensor.reshape(&new).unwrap(), Naive { shape: new, ..naive })
        }
        3 => {
            let (len, filler) =
                (shape[axis], Tensor::full(-1f32, &with(&shape, axis, y % 3)).unwrap());
            let joined =
                Naive::build(with(&shape, axis, len + y % 3 + 1), |index| match index[axis] {
                    at if at < len => naive.at(&index),
                    at if at < len + y % 3 => -1.0,
                    _ => naive.at(&with(&index, axis, 0)),
                });
            (
                Tensor::concat(&[tensor.clone(), filler, tensor.slice(axis, 0..1).unwrap()], axis)
                    .unwrap(),
                joined,
            )
        }
        4 => (
            tensor.affine(2.0, 1.0).unwrap(),
            Naive::build(shape, |index| naive.at(&index) * 2.0 + 1.0),
        ),
        _ => (tensor.cast(DType::F64).unwrap().cast(DType::F32).unwrap(), naive),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_chain_of_views_equals_the_naive_one(
        shape in prop::collection::vec(1..7usize, 1..5),
        steps in prop::collection::vec(prop::array::uniform4(0..1000usize), 0..7),
        in_memory: bool,
        tile in 1..50usize,
    ) {
        let (_file, mut tensor) = counting_in_file(&shape);
        let naive = Naive { values: (0..tensor.element_count()).map(|index| index as f32).collect(), shape };
        if in_memory {
            tensor = Tensor::from_vec(naive.values.clone(), &naive.shape).unwrap();
        }
        let (tensor, naive) = steps.into_iter().fold((tensor, naive), step);
        prop_assert_eq!(tensor.shape(), &naive.shape);
        prop_assert_eq!(&tensor.to_vec::<f32>().unwrap(), &naive.values);

        let mut covered = 0;
        for region in tensor.regions(tile) {
            let shifted = |index: Vec<usize>| index.iter().zip(&region).map(|(at, range)| at + range.start).collect::<Vec<_>>();
            let expected = Naive::build(region.iter().map(|range| range.len()).collect(), |index| naive.at(&shifted(index)));
            covered += expected.values.len();
            prop_assert_eq!(tensor.region(&region).unwrap().to_vec::<f32>().unwrap(), expected.values);
        }
        prop_assert_eq!(covered, naive.values.len());
    }
}

#[test]
fn large_transposes_of_every_width_are_right() {
    let (rows, columns) = (333, 1030);
    let (_file, source) = counting_in_file(&[rows, columns]);
    let bytes = source.to_bytes().unwrap();
    for dtype in [DType::U8, DType::U16, DType::F32, DType::U64] {
        let (width, columns) = (dtype.block_bytes(), 4 * columns / dtype.block_bytes());
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &bytes).unwrap();
        let stored = Arc::new(tensorferry_store::FileSource::open(&file).unwrap());
        let transposed = Tensor::from_source(stored, 0, dtype, &[rows, columns])
            .unwrap()
            .permute(&[1, 0])
            .unwrap();
        let expected = (0..columns)
            .flat_map(|column| (0..rows).map(move |row| (row * columns + column) * width));
        assert!(
            transposed
                .to_bytes()
                .unwrap()
                .chunks(width)
                .eq(expected.map(|at| &bytes[at..at + width])),
            "{dtype}"
        );
    }
}

#[test]
fn strides_may_be_zero_or_overlap_but_not_leave_the_source() {
    let source = Arc::new(MemorySource::new("bytes", [1u8, 2, 3, 4]));
    let view = |offset, shape: &[usize], strides: &[usize]| {
        Tensor::from_strided(source.clone(), offset, DType::U8, shape, strides)
    };
    assert_eq!(view(1, &[2, 3], &[1, 0]).unwrap().to_bytes().unwrap(), [2, 2, 2, 3, 3, 3]);
    assert_eq!(view(0, &[2, 3], &[1, 1]).unwrap().to_bytes().unwrap(), [1, 2, 3, 2, 3, 4]);
    assert_eq!(view(1, &[2, 3], &[1, 1]).unwrap_err().kind(), ErrorKind::Truncated);
    assert_eq!(view(0, &[2, 2], &[usize::MAX, 1]).unwrap_err().kind(), ErrorKind::Truncated);
    assert_eq!(view(0, &[usize::MAX, 2], &[0, 0]).unwrap_err().kind(), ErrorKind::Malformed);
}

#[test]
fn empty_tensors_and_scalars_go_through_every_view() {
    let empty = Tensor::zeros(DType::F16, &[3, 0]).unwrap().cast(DType::F32).unwrap();
    let viewed =
        empty.permute(&[1, 0]).unwrap().reshape(&[5, 0, 2]).unwrap().slice(0, 1..4).unwrap();
    assert_eq!((viewed.shape(), viewed.to_vec::<f32>().unwrap()), (&[3, 0, 2][..], vec![]));
    let scalar = Tensor::full(2.5f64, &[]).unwrap().cast(DType::BF16).unwrap();
    assert_eq!(
        scalar.reshape(&[1, 1]).unwrap().reshape(&[]).unwrap().to_vec::<f32>().unwrap(),
        [2.5]
    );
}

#[test]
fn wrong_arguments_are_errors() {
    let tensor = Tensor::zeros(DType::F32, &[2, 3]).unwrap();
    let other = Tensor::zeros(DType::F16, &[2, 3]).unwrap();
    let wrong = [
        tensor.slice(2, 0..1),
        tensor.slice(1, 2..4),
        tensor.permute(&[0, 0]),
        tensor.reshape(&[4]),
        Tensor::concat(&[tensor.clone(), other], 0),
    ];
    assert!(
        wrong
            .iter()
            .all(|result| result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Invalid))
    );
}

#[test]
fn tied_tensors_share_an_identity_even_when_cast() {
    let tensor = Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap();
    let row = |at: usize| tensor.slice(0, at..at + 1).unwrap().cast(DType::F16).unwrap();
    let rows = [row(0), row(0), row(1)];
    assert_eq!(rows[0].identity(), rows[1].identity());
    assert_ne!(rows[0].identity(), rows[2].identity());
    assert_ne!(tensor.identity(), tensor.permute(&[1, 0]).unwrap().identity());
}

#[test]
fn an_unreadable_tensor_fails_when_laid_out_and_not_before() {
    let view =
        Tensor::unreadable(DType::F32, &[2, 2], "it is sparse").unwrap().permute(&[1, 0]).unwrap();
    let error = Layout::new().push_tensor("edges", view).unwrap_err();
    assert_eq!((error.tensor(), error.message()), (Some("edges"), "it is sparse"));
}

#[test]
fn new_rows_are_the_mean_of_the_old() {
    let tensor = Tensor::from_vec(vec![1f32, 10.0, 2.0, 30.0], &[2, 2]).unwrap();
    assert_eq!(tensor.mean_rows(2).unwrap().to_vec::<f32>().unwrap(), [1.5, 20.0, 1.5, 20.0]);
}
