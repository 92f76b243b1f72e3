// Detects queries that belong to none of the classes, by the same rule as the Python package.

const computeDotProduct = (first, second) => first.reduce((sum, value, index) => sum + value * second[index], 0);
const computeMean = (values) => values.reduce((sum, value) => sum + value) / values.length;
const computeCentroid = (vectors) => vectors[0].map((_, index) => computeMean(vectors.map((vector) => vector[index])));

function l2Normalize(vector) {
  const norm = Math.sqrt(computeDotProduct(vector, vector)) || 1;
  return vector.map((value) => value / norm);
}

/**
 * Fits a similarity threshold, halfway between the classes' mean within-class similarity and
 * their examples' mean similarity to the nearest other class.
 *
 * @param {Float32Array[][]} featuresByClass The features of each example of at least two classes.
 * @returns {(features: Float32Array) => boolean} Whether a query belongs to one of the classes.
 */
export function fitOpenSetDetector(featuresByClass) {
  const unitVectorsByClass = featuresByClass.map((classFeatures) => classFeatures.map(l2Normalize));
  const centroids = unitVectorsByClass.map(computeCentroid);
  const withinClassSimilarities = [];
  const betweenClassSimilarities = [];
  for (const [classIndex, vectors] of unitVectorsByClass.entries()) {
    if (vectors.length > 1) {
      // The mean cosine over pairs of distinct examples follows from the centroid's squared norm.
      const squaredNorm = computeDotProduct(centroids[classIndex], centroids[classIndex]);
      withinClassSimilarities.push((squaredNorm * vectors.length - 1) / (vectors.length - 1));
    }
    const otherCentroids = centroids.toSpliced(classIndex, 1);
    const maxSimilarities = vectors.map((vector) =>
      Math.max(...otherCentroids.map((centroid) => computeDotProduct(vector, centroid))),
    );
    betweenClassSimilarities.push(computeMean(maxSimilarities));
  }
  // With one example of each class there is no within-class similarity, so every query is accepted.
  const threshold = withinClassSimilarities.length
    ? (computeMean(withinClassSimilarities) + computeMean(betweenClassSimilarities)) / 2
    : -Infinity;
  return (features) => {
    const query = l2Normalize(features);
    return centroids.some((centroid) => computeDotProduct(query, centroid) >= threshold);
  };
}
