#include "backends/vulkan/device.h"

#include "base/numbers.h"

enum {
    LIST_LIMIT = 32,
    THREADS_NEEDED = 256,
    SHARED_BYTES_NEEDED = 32 << 10,
    VENDOR_NVIDIA = 0x10de
};

struct device_details {
    VkPhysicalDeviceProperties2 properties;
    VkPhysicalDeviceVulkan11Properties properties11;
    VkPhysicalDeviceVulkan13Properties properties13;
    VkPhysicalDeviceFeatures2 features;
    VkPhysicalDeviceVulkan12Features features12;
    VkPhysicalDeviceVulkan13Features features13;
    uint32_t family, copy_family, timestamp_bits;
    bool has_queue, has_copy_queue;
};

static void find_queue(const struct vulkan_loader *vk, VkPhysicalDevice physical,
                       struct device_details *details) {
    VkQueueFamilyProperties families[LIST_LIMIT];
    uint32_t count = LIST_LIMIT;
    vk->GetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
    // Long work on a queue without graphics holds up the desktop less.
    for (uint32_t i = count; i-- > 0;) {
        VkQueueFlags flags = families[i].queueFlags;
        if (flags & VK_QUEUE_COMPUTE_BIT &&
            (!details->has_queue || !(flags & VK_QUEUE_GRAPHICS_BIT))) {
            details->has_queue = true;
            details->family = i;
            details->timestamp_bits = families[i].timestampValidBits;
        }
        // Video and optical flow engines copy too, but are not made for it.
        if ((flags & ~(VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT)) ==
            VK_QUEUE_TRANSFER_BIT) {
            details->has_copy_queue = true;
            details->copy_family = i;
        }
    }
}

// What the device's version of Vulkan does not define stays zero.
static void find_details(const struct vulkan_loader *vk, VkPhysicalDevice physical,
                         struct device_details *details) {
    *details = (struct device_details){
        .properties.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
        .properties11.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES,
        .properties13.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES,
        .features.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
        .features12.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
        .features13.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
    vk->GetPhysicalDeviceProperties2(physical, &details->properties);
    uint32_t version = details->properties.properties.apiVersion;
    if (version < VK_API_VERSION_1_2)
        return;
    details->properties.pNext = &details->properties11;
    details->features.pNext = &details->features12;
    if (version >= VK_API_VERSION_1_3) {
        details->properties11.pNext = &details->properties13;
        details->features12.pNext = &details->features13;
    }
    vk->GetPhysicalDeviceProperties2(physical, &details->properties);
    vk->GetPhysicalDeviceFeatures2(physical, &details->features);
    find_queue(vk, physical, details);
}

// NULL for a device that has all that the shaders need.
static const char *missing_feature(const struct device_details *details) {
    const VkPhysicalDeviceLimits *limits = &details->properties.properties.limits;
    if (details->properties.properties.apiVersion < VK_API_VERSION_1_2)
        return "Vulkan 1.2";
    if (!details->has_queue)
        return "a compute queue";
    if (!details->features12.bufferDeviceAddress || !details->features.features.shaderInt64)
        return "buffer addresses or 64-bit integers";
    if (!(details->properties11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_ARITHMETIC_BIT))
        return "subgroup arithmetic";
    if (limits->maxComputeSharedMemorySize < SHARED_BYTES_NEEDED ||
        MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]) <
            THREADS_NEEDED)
        return "workgroups of 256 threads with 32 KiB of shared memory";
    return NULL;
}

static int preference(VkPhysicalDeviceType type, bool software) {
    switch (type) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU:
        return 4;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU:
        return 3;
    case VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU:
        return 2;
    default:
        return software;
    }
}

// Numbers the usable devices by type, the best first, and within a type as the driver lists them.
static enum status choose(struct vulkan_device *device, struct vulkan_device_options options,
                          struct error *error) {
    VkPhysicalDevice all[LIST_LIMIT];
    uint32_t count = LIST_LIMIT;
    if (device->vk.EnumeratePhysicalDevices(device->vk.instance, &count, all) < VK_SUCCESS)
        count = 0;
    error_set(error, STATUS_DEVICE, "Vulkan lists no GPU; install its driver, or use `device=cpu`");
    int scores[LIST_LIMIT], usable = 0;
    for (uint32_t i = 0; i < count; i++) {
        struct device_details details;
        find_details(&device->vk, all[i], &details);
        const char *missing = missing_feature(&details);
        scores[i] =
            missing ? 0 : preference(details.properties.properties.deviceType, options.software);
        if (missing)
            error_set(error, STATUS_DEVICE, "%s lacks %s; update its driver, or use `device=cpu`",
                      details.properties.properties.deviceName, missing);
    }
    for (int score = preference(VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, false); score > 0; score--) {
        for (uint32_t i = 0; i < count; i++)
            if (scores[i] == score && usable++ == options.card)
                device->physical = all[i];
        device->peers = device->peers ? device->peers : usable;
    }
    if (usable && !device->physical)
        error_set(error, STATUS_DEVICE,
                  "there is no vulkan:%d; Vulkan lists %d usable device%s, from vulkan:0 on",
                  options.card, usable, usable == 1 ? "" : "s");
    return device->physical ? STATUS_OK : STATUS_DEVICE;
}

static bool is_software(const struct vulkan_device *device) {
    return device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}

#ifdef QUERN_VULKAN_MATRICES
static bool divides(uint32_t part, uint32_t whole) {
    return part >= 8 && whole % part == 0;
}

// Takes the largest shape that multiplies float16 into float32 and divides our tiles.
static bool find_matrix_shape(struct vulkan_device *device) {
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)device->vk.GetInstanceProcAddr(
            device->vk.instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR shapes[4 * LIST_LIMIT];
    uint32_t count = COUNT_OF(shapes), *best = device->matrix_shape;
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){
            .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    if (!list || list(device->physical, &count, shapes) < VK_SUCCESS)
        return false;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++) {
        bool fits = s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
                    s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType &&
                    s->scope == VK_SCOPE_SUBGROUP_KHR && !s->saturatingAccumulation &&
                    divides(s->MSize, 16) && divides(s->NSize, MIN(device->subgroup, 16)) &&
                    divides(s->KSize, 16);
        if (fits && s->MSize * s->NSize * s->KSize > best[0] * best[1] * best[2]) {
            best[0] = s->MSize;
            best[1] = s->NSize;
            best[2] = s->KSize;
        }
    }
    return best[0];
}

static bool offers_matrices(struct vulkan_device *device, const struct device_details *details) {
    if (!details->features12.shaderFloat16 || !details->features12.vulkanMemoryModel ||
        !details->features12.vulkanMemoryModelDeviceScope ||
        !details->features13.computeFullSubgroups || !divides(device->subgroup, 64) ||
        !(details->properties11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) ||
        !vulkan_has_extension(&device->vk, device->physical,
                              VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME))
        return false;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
    VkPhysicalDeviceFeatures2 features = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
                                          .pNext = &matrices};
    device->vk.GetPhysicalDeviceFeatures2(device->physical, &features);
    return matrices.cooperativeMatrix && find_matrix_shape(device);
}
#endif

// A software driver only emulates the variants, but gets them so that they can be tested.
static enum product_kind best_products(struct vulkan_device *device,
                                       const struct device_details *details,
                                       enum product_kind most) {
#ifdef QUERN_VULKAN_MATRICES
    if (most >= PRODUCT_MATRICES && offers_matrices(device, details))
        return PRODUCT_MATRICES;
#endif
    bool dots = details->features13.shaderIntegerDotProduct &&
                (details->properties13.integerDotProduct4x8BitPackedSignedAccelerated ||
                 is_software(device));
#ifndef QUERN_VULKAN_DOTS
    dots = false;
#endif
    return most >= PRODUCT_DOTS && dots ? PRODUCT_DOTS : PRODUCT_FLOATS;
}

static enum status create(struct vulkan_device *device, struct error *error) {
    bool matrices = device->products == PRODUCT_MATRICES;
    VkPhysicalDeviceVulkan13Features features13 = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
        .shaderIntegerDotProduct = device->products == PRODUCT_DOTS,
        .computeFullSubgroups = matrices};
    VkPhysicalDeviceVulkan12Features features12 = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
        .pNext = device->products == PRODUCT_FLOATS ? NULL : &features13,
        .bufferDeviceAddress = true,
        .timelineSemaphore = true,
        .shaderFloat16 = matrices,
        .vulkanMemoryModel = matrices,
        .vulkanMemoryModelDeviceScope = matrices};
    const char *extensions[2];
    uint32_t count = 0;
    if (vulkan_has_extension(&device->vk, device->physical, "VK_KHR_portability_subset"))
        extensions[count++] = "VK_KHR_portability_subset";
#ifdef QUERN_VULKAN_MATRICES
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix_features = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR,
        .cooperativeMatrix = true};
    if (matrices) {
        features13.pNext = &matrix_features;
        extensions[count++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
    }
#endif
    const float priority = 1;
    VkDeviceQueueCreateInfo queues[2];
    for (int i = 0; i < 2; i++)
        queues[i] = (VkDeviceQueueCreateInfo){.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                              .queueFamilyIndex =
                                                  (i ? device->upload_queue : device->queue).family,
                                              .queueCount = 1,
                                              .pQueuePriorities = &priority};
    VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = &features12,
                               .queueCreateInfoCount = device->upload_queue.computes ? 1 : 2,
                               .pQueueCreateInfos = queues,
                               .enabledExtensionCount = count,
                               .ppEnabledExtensionNames = extensions,
                               .pEnabledFeatures =
                                   &(VkPhysicalDeviceFeatures){.shaderInt64 = true}};
    VkDevice handle;
    VkResult result = device->vk.CreateDevice(device->physical, &info, NULL, &handle);
    if (result != VK_SUCCESS)
        return FAIL(error, STATUS_DEVICE, "%s does not start (Vulkan error %d); use `device=cpu`",
                    device->properties.deviceName, (int)result);
    device->handle = handle;
    device->vk.GetDeviceQueue(handle, device->queue.family, 0, &device->queue.handle);
    device->vk.GetDeviceQueue(handle, device->upload_queue.family, 0, &device->upload_queue.handle);
    return STATUS_OK;
}

enum status vulkan_device_open(struct vulkan_device *device, struct vulkan_device_options options,
                               struct error *error) {
    pthread_mutex_init(&device->queue_lock, NULL);
    TRY(vulkan_loader_open(&device->vk, error));
    TRY(choose(device, options, error));
    struct device_details details;
    find_details(&device->vk, device->physical, &details);
    device->properties = details.properties.properties;
    device->queue = (struct vulkan_queue){.family = details.family, .computes = true};
    device->upload_queue = details.has_copy_queue
                               ? (struct vulkan_queue){.family = details.copy_family}
                               : device->queue;
    device->timestamp_bits = details.timestamp_bits;
    device->subgroup = details.properties11.subgroupSize;
    device->largest_buffer = details.properties11.maxMemoryAllocationSize;
    if (details.properties13.maxBufferSize)
        device->largest_buffer = MIN(device->largest_buffer, details.properties13.maxBufferSize);
    device->products = best_products(device, &details, options.product_limit);
    // On a software driver, one variant takes the slow way so that tests cover both.
    device->slow_conversions = device->properties.vendorID == VENDOR_NVIDIA ||
                               (is_software(device) && device->products == PRODUCT_MATRICES);
    return create(device, error);
}

void vulkan_device_close(struct vulkan_device *device) {
    if (device->handle)
        device->vk.DestroyDevice(device->handle, NULL);
    vulkan_loader_close(&device->vk);
    pthread_mutex_destroy(&device->queue_lock);
}
